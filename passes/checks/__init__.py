"""How a conversion is checked: against the `original` model, against the rewritten `graph`, or by its `ops`."""
