"""From the user's arguments to `Problems`: shapes, group labels and the common options."""
