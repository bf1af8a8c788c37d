"""The snapshot container, its array codec and format migrations."""
