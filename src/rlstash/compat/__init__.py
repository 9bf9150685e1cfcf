"""Drop-ins for other projects' checkpoint functions: the same files, written atomically and read inertly."""
