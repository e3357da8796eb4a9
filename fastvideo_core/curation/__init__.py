"""From raw footage to a table of clips: cuts, bars, scores, duplicates and captions."""
