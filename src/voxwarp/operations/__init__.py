"""Operations with existing transforms: apply, convert, jacobian, evaluate and label fusion."""
