"""Plans for arrays that lie on a mesh of devices."""
