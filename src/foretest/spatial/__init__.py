"""The test for spatially variable genes, on arrays. `slide.scan_slide` runs it."""
