"""Access to local and remote files: locations, listings, downloads, archives, atomic writes and the local cache."""
