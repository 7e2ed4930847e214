"""What a user reads about a run: the model card, the HTML report and their plots."""

VERSION = 5
