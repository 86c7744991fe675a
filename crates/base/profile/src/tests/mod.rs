mod derivation;
mod text;
