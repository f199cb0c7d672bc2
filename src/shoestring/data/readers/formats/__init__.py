"""File formats, each read as rows or as text: JSON, CSV, workbooks, Parquet and documents."""
