"""From entries to samples: selecting, cutting into windows and filtering."""
