"""Matrix products in every weight layout, for dense layers and for experts."""
