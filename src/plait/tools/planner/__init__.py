"""`plait plan`: estimating memory and step time, and searching for a layout."""
