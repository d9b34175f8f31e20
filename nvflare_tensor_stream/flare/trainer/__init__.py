"""What happens around a site's trainer."""
