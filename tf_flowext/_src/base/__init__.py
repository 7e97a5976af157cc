"""What every other package uses: argument checks, notices, tables, progress and atomic files."""
