"""Numbers that forked processes share."""

import mmap


def shared_rows(rows: int, columns: int) -> "list[memoryview[float]]":
    """Rows of zeros, in memory that outlives any one worker and leaves no file behind.

    Each cell has one writer at a time and is one aligned word, so readers need no lock.
    """
    width = (columns // 8 + 1) * 8  # Whole cache lines, so that writers do not slow each other.
    cells = memoryview(mmap.mmap(-1, rows * width * 8)).cast("d")
    return [cells[row * width : row * width + columns] for row in range(rows)]
