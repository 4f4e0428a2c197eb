"""Users' files: reading text, images, labels, weights and models, and writing so that a failure loses nothing."""
