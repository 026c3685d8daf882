"""A site's own verb, benchmark tool and health check."""
