"""What a user reads about a run: the model card, the HTML report and their plots."""

# Part of the cache key of reports and releases. Raise it when their content changes.
VERSION = 7
