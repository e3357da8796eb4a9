"""A dataset on disk or in an object store: manifests, publishing, verification."""
