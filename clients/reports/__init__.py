"""One report, as a terminal table, JSON, CSV and HTML."""
