"""The other graph models of the article series. Each script is independent of PinSAGE's model."""
