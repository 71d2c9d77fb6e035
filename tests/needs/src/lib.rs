//! The attribute of tests that need an outside component.

use proc_macro::TokenStream;
use quote::{format_ident, quote};
use syn::{Ident, ItemFn, Token, parse_macro_input, punctuated::Punctuated};

/// Marks a test that needs components of `scripts/setup`. It stands above `#[test]`.
///
/// With `#[needs(docker, root)]`, the test `mounts` becomes `mounts::needs_docker_root`, and `cargo test` ignores it.
/// `scripts/test` reads such names to set the components up, and `.config/nextest.toml` to choose the tier.
#[proc_macro_attribute]
pub fn needs(components: TokenStream, test: TokenStream) -> TokenStream {
    let components =
        parse_macro_input!(components with Punctuated::<Ident, Token![,]>::parse_terminated);
    let components: Vec<String> = components.iter().map(Ident::to_string).collect();
    let reason = format!("needs {}; scripts/test runs it", components.join(", "));

    let mut test = parse_macro_input!(test as ItemFn);
    let module = test.sig.ident;
    test.sig.ident = format_ident!("needs_{}", components.join("_"));
    let expanded = quote! {
        mod #module {
            use super::*;

            #[ignore = #reason]
            #test
        }
    };
    expanded.into()
}
