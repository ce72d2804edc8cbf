"""Spreadsheet input and output: read CSV files and workbooks, parse their cells, and write CSV."""
