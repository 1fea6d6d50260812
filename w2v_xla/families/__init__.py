"""A folder for each family of encoders: its front end, its stack, and what other tools call their weights."""
