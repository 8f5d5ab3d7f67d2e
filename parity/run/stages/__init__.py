"""The stages that judge a server on the routes that its users call, and the soak. `entry` lists them."""
