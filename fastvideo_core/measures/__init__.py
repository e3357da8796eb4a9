"""The measures of videos: their features, the scores that follow from those, and the statistics of scores."""
