"""Tabular data: CSV, TSV, xlsx, Parquet and DataFrame input, cell decoding, and CSV, TSV and Parquet output."""
