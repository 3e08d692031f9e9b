// Extends a cluster from inside a pod: an admission webhook and an aggregated API on one TLS port.
//
//	extension PORT CERTIFICATE KEY
package main

import (
	"encoding/json"
	"log"
	"net/http"
	"os"
)

type object = map[string]any

const version = "peer.test/v1"

func main() {
	if len(os.Args) != 4 {
		log.Fatal("usage: extension PORT CERTIFICATE KEY")
	}
	http.HandleFunc("POST /refuse", refuse)
	http.HandleFunc("GET /apis/"+version, func(w http.ResponseWriter, _ *http.Request) {
		greetings := object{"name": "greetings", "singularName": "greeting", "kind": "Greeting", "verbs": []string{"get"}}
		answer(w, object{"apiVersion": "v1", "kind": "APIResourceList", "groupVersion": version, "resources": []object{greetings}})
	})
	http.HandleFunc("GET /apis/"+version+"/greetings/{name}", func(w http.ResponseWriter, r *http.Request) {
		text := "hello " + r.Header.Get("X-Remote-User")
		answer(w, object{"apiVersion": version, "kind": "Greeting", "metadata": object{"name": r.PathValue("name")}, "text": text})
	})
	log.Fatal(http.ListenAndServeTLS(":"+os.Args[1], os.Args[2], os.Args[3], nil))
}

func refuse(w http.ResponseWriter, r *http.Request) {
	var review struct{ Request struct{ UID, Name string } }
	if err := json.NewDecoder(r.Body).Decode(&review); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	status := object{"message": "the webhook on port " + os.Args[1] + " refuses " + review.Request.Name}
	response := object{"uid": review.Request.UID, "allowed": false, "status": status}
	answer(w, object{"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})
}

func answer(w http.ResponseWriter, body object) {
	w.Header().Set("Content-Type", "application/json")
	json.NewEncoder(w).Encode(body)
}
