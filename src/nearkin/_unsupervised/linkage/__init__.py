"""Record linkage: one Fellegi-Sunter model for duplicates in one table and for links between two."""
