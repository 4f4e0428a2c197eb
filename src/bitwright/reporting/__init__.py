"""What a prepared model quantizes, and what that costs."""
