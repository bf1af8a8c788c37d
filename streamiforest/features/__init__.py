"""From a raw event to a row of numbers: field roles, categories, entities and series."""
