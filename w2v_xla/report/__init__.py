"""Renders a self-contained HTML page about one run or several."""
