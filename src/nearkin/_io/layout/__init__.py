"""Detection of the header, footer and total rows among a file's rows."""
