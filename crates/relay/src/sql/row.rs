//! Decodes the cells of a result row into a value, a tuple or a struct.

use outboxd_core::Error;

use super::Cell;
use crate::Result;

/// A type that one column can be decoded into.
pub trait FromCell: Sized {
    /// Returns `None` if `cell` is not a value of this type.
    fn from_cell(cell: Cell<'_>) -> Option<Self>;
}

/// A type that the leading columns of a row can be decoded into. [`define_row`] implements it for a struct.
pub trait FromRow: Sized + Send {
    /// Fails if `cells` has too few columns, or if a column has a value that its field cannot represent.
    fn from_row(cells: &[Cell<'_>]) -> Result<Self>;
}

impl FromCell for i64 {
    fn from_cell(cell: Cell<'_>) -> Option<Self> {
        cell.to_int()
    }
}

/// NULL is false, as it is in a WHERE clause.
impl FromCell for bool {
    fn from_cell(cell: Cell<'_>) -> Option<Self> {
        Some(cell.is_true())
    }
}

impl FromCell for String {
    fn from_cell(cell: Cell<'_>) -> Option<Self> {
        cell.to_text()
    }
}

impl FromCell for Vec<u8> {
    fn from_cell(cell: Cell<'_>) -> Option<Self> {
        cell.to_bytes()
    }
}

impl<T: FromCell> FromCell for Option<T> {
    fn from_cell(cell: Cell<'_>) -> Option<Self> {
        match cell {
            Cell::Null => Some(None),
            _ => T::from_cell(cell).map(Some),
        }
    }
}

/// A column whose value is not used.
impl FromCell for () {
    fn from_cell(_: Cell<'_>) -> Option<Self> {
        Some(())
    }
}

/// Decodes the next of `cells` for the field `field_name`. A mismatch is a server or proxy error, which is retried on a
/// new connection.
pub fn decode_next_cell<T: FromCell>(cells: &mut std::slice::Iter<'_, Cell<'_>>, field_name: &str) -> Result<T> {
    cells.next().and_then(|cell| T::from_cell(*cell)).ok_or_else(|| {
        let type_name = std::any::type_name::<T>();
        Error::unavailable(format!("the server's reply has no value of type {type_name} for {field_name}"))
            .with_code("reply_decode_failed")
    })
}

impl<T: FromCell + Send> FromRow for T {
    fn from_row(cells: &[Cell<'_>]) -> Result<Self> {
        decode_next_cell(&mut cells.iter(), "column 1")
    }
}

macro_rules! implement_from_row_for_tuple {
    ($($element:ident $number:literal),+) => {
        impl<$($element: FromCell + Send),+> FromRow for ($($element,)+) {
            fn from_row(cells: &[Cell<'_>]) -> Result<Self> {
                let mut cells = cells.iter();
                Ok(($(decode_next_cell::<$element>(&mut cells, concat!("column ", $number))?,)+))
            }
        }
    };
}

implement_from_row_for_tuple!(A 1, B 2);
implement_from_row_for_tuple!(A 1, B 2, C 3);

/// Defines a struct whose fields are the columns of a query, in order, and implements [`FromRow`] for it.
macro_rules! define_row {
    (
        $(#[$attribute:meta])*
        $visibility:vis struct $name:ident {
            $($(#[$field_attribute:meta])* $field_visibility:vis $field:ident: $field_type:ty),+ $(,)?
        }
    ) => {
        $(#[$attribute])*
        $visibility struct $name {
            $($(#[$field_attribute])* $field_visibility $field: $field_type),+
        }

        impl $crate::sql::FromRow for $name {
            fn from_row(cells: &[$crate::sql::Cell<'_>]) -> $crate::Result<Self> {
                let mut cells = cells.iter();
                Ok(Self { $($field: $crate::sql::decode_next_cell(&mut cells, stringify!($field))?),+ })
            }
        }
    };
}
pub(crate) use define_row;

#[cfg(test)]
mod tests {
    use super::*;

    define_row! {
        #[derive(Debug, PartialEq)]
        struct LeaseRow {
            token: i64,
            holder: Option<String>,
            is_expired: bool,
        }
    }

    #[test]
    fn struct_takes_the_leading_columns_in_order() {
        let row = LeaseRow::from_row(&[Cell::Bytes(b"-12"), Cell::Null, Cell::Int(1), Cell::Bytes(b"unused")]);
        assert_eq!(row, Ok(LeaseRow { token: -12, holder: None, is_expired: true }));
    }

    #[test]
    fn missing_column_null_or_wrong_type_is_an_error() {
        assert!(LeaseRow::from_row(&[Cell::Int(1), Cell::Null]).is_err());
        for cell in [Cell::Null, Cell::Bytes(b""), Cell::Bytes(b"1.5")] {
            assert!(i64::from_row(&[cell]).is_err_and(|error| error.is_transient()), "{cell:?}");
        }
        assert!(Option::<i64>::from_row(&[Cell::Bytes(b"text")]).is_err());
        assert!(<(i64, String)>::from_row(&[Cell::Int(1), Cell::Null]).is_err());
    }
}
