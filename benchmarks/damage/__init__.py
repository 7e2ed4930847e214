"""How much random damage to a checkpoint `check --source --deep` reports."""
