"""Row storage and neighbor search over the stored rows. No module here requires a target."""
