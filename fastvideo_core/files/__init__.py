"""Bytes wherever they live: locations, listings, downloads, archives and the local cache."""
