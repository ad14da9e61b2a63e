"""The CF conventions, as pure functions: masks, packing and calendars."""
