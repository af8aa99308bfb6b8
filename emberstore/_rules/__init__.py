"""What built-in rules and users' own share: settings, checks and one compiled signature."""
