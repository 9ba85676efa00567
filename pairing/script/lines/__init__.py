"""In a diagnostic rerun, follows the script's own lines and their variables. It needs only the standard library."""
