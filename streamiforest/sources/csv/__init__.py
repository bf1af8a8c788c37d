"""Reads CSV, TSV and related formats as users save them."""
