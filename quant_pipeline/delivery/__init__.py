"""`--output`: a release, put where people serve it from. Nothing partial is ever current."""
