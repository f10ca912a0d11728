"""Reports drawn as HTML, with no script and nothing to fetch."""
