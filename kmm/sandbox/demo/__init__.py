"""`kmm demo`: the life of a user's Modules, on nodes made to fit them."""
