"""Column encoders. A new column type is one module in this package that subclasses `base.ColumnEncoder`."""
