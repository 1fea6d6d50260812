"""Reads fairseq's recipes as configs of ours."""
