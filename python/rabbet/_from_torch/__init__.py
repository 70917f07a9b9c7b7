"""The importer of ATen graphs. It lies below the driver, and `rabbet._torch` above."""
