"""Settings, and where they come from: config files, flags and users' extensions."""
