package rewrap

// Place is the point before which every object is done.
type Place struct {
	// Finished counts resources, in order of their names. Continue is the list token within the next.
	Finished int
	Continue string
}

// Supervisor is a caller that watches every node's gateway and API server. Its
// runs wait for no key, and fail where they cannot rule out plaintext.
type Supervisor struct {
	From Place
	// Reached is told of each later Place.
	Reached func(Place)
	// CanaryNamespace holds the Secret [CanaryName].
	CanaryNamespace string
}

// NewSupervised is New for a Supervisor.
func NewSupervised(o Options, s Supervisor) (*Job, error) {
	j, err := New(o)
	if err != nil {
		return nil, err
	}
	j.supervisor, j.state.reached = &s, s.Reached
	if s.From.Finished >= 0 && s.From.Finished <= len(j.Resources) {
		j.state.Finished, j.state.Continue = s.From.Finished, s.From.Continue
	}
	return j, nil
}
