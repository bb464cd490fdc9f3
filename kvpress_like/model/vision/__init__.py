"""Images, from their files to the features that stand in for their tokens."""
