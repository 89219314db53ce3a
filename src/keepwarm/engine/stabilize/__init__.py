"""`stabilize`: chooses the edits that make a prompt repeat, by sorting, moving and cutting."""
