"""What every part needs: errors, files, tables, flags and torch's private APIs."""
