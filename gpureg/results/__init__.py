"""`Fit`, and what it computes, prints and exports."""
