"""What each source learns: its scene, its normalisation statistics, its memory and its head."""
