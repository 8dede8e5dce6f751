module flotilla.example/flotilla

go 1.24

require (
	github.com/google/flatbuffers v25.12.19+incompatible
	github.com/zeebo/xxh3 v1.2.1
)

require golang.org/x/sys v0.30.0 // indirect
